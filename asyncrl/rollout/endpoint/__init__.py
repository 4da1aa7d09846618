"""Serves OpenAI's and Anthropic's APIs to each episode that asks, from one server on each generator."""

from asyncrl.rollout.endpoint.server import Endpoints

__all__ = ["Endpoints"]
