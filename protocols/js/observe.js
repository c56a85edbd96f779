// Joins a swarm with js-libp2p, and prints each profile and outcome event whose signature holds.
// Usage: node observe.js MULTIADDR KEY_FILE [SWARM_NAME]

import './polyfill.js'
import { readFileSync } from 'node:fs'
import { noise } from '@chainsafe/libp2p-noise'
import { yamux } from '@chainsafe/libp2p-yamux'
import { generateKeyPair } from '@libp2p/crypto/keys'
import { gossipsub } from '@libp2p/gossipsub'
import { identify } from '@libp2p/identify'
import { tcp } from '@libp2p/tcp'
import { byteStream } from '@libp2p/utils'
import { decode } from '@msgpack/msgpack'
import { multiaddr } from '@multiformats/multiaddr'
import { createLibp2p } from 'libp2p'
import { frames, prove, sign, verify } from './wire.js'

const [address, keyFile, swarm = 'gnus'] = process.argv.slice(2)
const key = Buffer.from(readFileSync(keyFile, 'utf8').trim(), 'hex')
const PROFILES = `/gnus/${swarm}/profiles/1`
const EVENTS = `/gnus/${swarm}/events/1`

const privateKey = await generateKeyPair('Ed25519')
const node = await createLibp2p({
  privateKey,
  transports: [tcp()],
  connectionEncrypters: [noise()],
  streamMuxers: [yamux()],
  connectionMonitor: { enabled: false },
  services: { identify: identify(), pubsub: gossipsub() }
})

async function report (kind, envelope, domain, expectedSigner) {
  const { signer, message } = await verify(envelope, domain)
  if (signer !== expectedSigner) throw new Error('an envelope under another name')
  console.log(JSON.stringify({ kind, signer, ...message }))
}

async function hello (connection) {
  const [me, peer] = [node.peerId.toString(), connection.remotePeer.toString()]
  const stream = await connection.newStream('/gnus/hello/1')
  const talk = frames(byteStream(stream), 701_000)
  const check = (proof, key, subject) => {
    if (!Buffer.from(prove(key, subject, peer, me)).equals(proof)) throw new Error('a wrong key')
  }

  const lasting = key.subarray(0, 16)
  await talk.send({ version: 1, release: 'js', swarm, kinship: prove(lasting, `kin ${swarm}`, me, peer) })
  const greeting = await talk.receive()
  if (greeting.version !== 1 || greeting.swarm !== swarm) throw new Error('another swarm')
  check(greeting.kinship, lasting, `kin ${swarm}`)
  // An observer is given the current key, so it has no use for a revocation.
  if (greeting.epoch > 0) await talk.receive()

  await talk.send({ membership: prove(key, `member ${swarm}`, me, peer) })
  check((await talk.receive()).membership, key, `member ${swarm}`)

  await talk.send({ announcement: await sign(privateKey, PROFILES, { profile: {} }, Date.now()) })
  await report('introduction', (await talk.receive()).announcement, PROFILES, peer)
  await stream.close()
}

const { pubsub } = node.services
pubsub.addEventListener('message', ({ detail: { topic, data, from } }) =>
  report(topic === EVENTS ? 'events' : 'profile', decode(data), topic, from.toString()))
pubsub.subscribe(PROFILES)
pubsub.subscribe(EVENTS)
await hello(await node.dial(multiaddr(address)))
