"""Queues, timers and worker processes. Nothing here knows about RL."""
