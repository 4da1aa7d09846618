"""An OpenEnv server for guessing a number. It takes a socket's descriptor and its number of sessions."""

import socket
import sys
import time

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    guess: int


class Hint(Observation):
    hint: str


class Screen(Hint):
    screenshot: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    number, screenshots = 0, ()

    def reset(self, seed=0, screenshots=()):
        self.number, self.screenshots = seed, list(screenshots)
        return self.show(hint="Guess.", metadata={"number": seed})

    def step(self, action):
        if action.guess == -1:
            time.sleep(100)
        if action.guess == -2:
            raise KeyError("a bug")
        right = action.guess == self.number
        return self.show(hint="Yes." if right else "No.", reward=1 if right else -0.25, done=right)

    def show(self, **fields):
        return Screen(screenshot=self.screenshots.pop(0), **fields) if self.screenshots else Hint(**fields)

    @property
    def state(self):
        return State()


descriptor, sessions = map(int, sys.argv[1:])
app = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=sessions)
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([socket.socket(fileno=descriptor)])
