# A bootstrap node with no model, and two workers that learn from each other. In this folder:
#
#   gnusnode swarm init --key-file swarm.key && chmod 644 swarm.key
#   docker compose up --wait bootstrap
#   export HUB_ID=$(docker compose exec bootstrap gnusnode status --json | jq -r .peer_id)
#   docker compose up --wait
#   docker compose exec worker-1 gnusnode ask "Name three colours."
#
# Compose mounts a secret with the file's own mode, and the containers' user must read the key. So
# keep this folder closed to other users, and move swarm.operator.key out of it.

x-node: &node
  image: gnusnode
  restart: unless-stopped
  secrets: [swarm.key]
  cap_drop: [ALL]
  environment: &swarm
    GNUSNODE_SWARM_KEY_FILE: /run/secrets/swarm.key
    GNUSNODE_SWARM_LISTEN: /ip4/0.0.0.0/tcp/4001

x-worker: &worker
  <<: *node
  # The image is the one that `bootstrap` builds.
  pull_policy: never
  depends_on: [bootstrap]
  environment:
    <<: *swarm
    GNUSNODE_SWARM_BOOTSTRAP: /dns4/bootstrap/tcp/4001/p2p/${HUB_ID:-}
    GNUSNODE_MODEL_THREADS: 1

services:
  bootstrap:
    <<: *node
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [run, --model, none]
    volumes: [bootstrap:/var/lib/gnusnode]
  worker-1:
    <<: *worker
    volumes: [worker-1:/var/lib/gnusnode]
  worker-2:
    <<: *worker
    volumes: [worker-2:/var/lib/gnusnode]

volumes:
  bootstrap:
  worker-1:
  worker-2:

secrets:
  swarm.key:
    file: swarm.key
