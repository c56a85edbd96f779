"""From features to decisions: scheduling, replay and EGGROLL."""
