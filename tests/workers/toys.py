"""Tiny environments, which the tests' child processes find as "tests.workers.toys:Name-v0"."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Corridor(gym.Env):
    """Five rooms, each with one door that leads on and two that end the episode. The last pays 1."""

    observation_space = spaces.Discrete(6)
    action_space = spaces.Discrete(3, start=-1)
    DOORS = (1, -1, 0, -1, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = 0
        return self.room, {}

    def step(self, action):
        if action != self.DOORS[self.room]:
            return self.room, 0.0, True, False, {}
        self.room += 1
        return self.room, float(self.room == 5), self.room == 5, False, {}


class Lottery(gym.Env):
    """Pays 1 a step whatever is done. An episode lasts ten steps, or with chance `failures` only one."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, failures):
        self.failures = failures

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 1 if self.np_random.random() < self.failures else 10
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(1, np.float32), 1.0, self.left == 0, False, {}


class Dials(gym.Env):
    """Shows the action that it was given, and never ends."""

    observation_space = spaces.Dict(dials=spaces.Box(0, 9, (2,), np.int64))
    action_space = spaces.MultiDiscrete([2, 3], start=[1, 5])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"dials": np.zeros(2, np.int64)}, {}

    def step(self, action):
        return {"dials": action}, 0.0, False, False, {}


class Camera(gym.Env):
    """Shows noise in colour, with the channels last, and pays 5 a step."""

    observation_space = spaces.Box(0, 255, (40, 48, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 5.0, False, False, {}


class Gauge(gym.Env):
    """Shows float64 numbers, and ends at once."""

    observation_space = spaces.Box(0, 1, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(2), {}

    def step(self, action):
        return self.np_random.random(2), 1.0, True, False, {}


class Clock(gym.Env):
    """Shows the time, the episode's length and the last action, and pays the time plus that action.

    An episode of even length terminates, and one of odd length is cut short.
    """

    observation_space = spaces.Box(-1, 12, (3,))
    action_space = spaces.Discrete(2)

    def draw_length(self):
        return self.np_random.integers(1, 13)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.final = 0, self.draw_length()
        return np.array([0, self.final, -1], np.float32), {}

    def step(self, action):
        self.time += 1
        over, even = bool(self.time == self.final), bool(self.final % 2 == 0)
        obs = np.array([self.time, self.final, action], np.float32)
        return obs, float(self.time + action), over and even, over and not even, {}


class Cue(gym.Env):
    """Shows one of two doors, and then nothing. Taking that door at the third step pays 1."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door, self.left = int(self.np_random.integers(2)), 3
        return self.door, {}

    def step(self, action):
        self.left -= 1
        return 2, float(self.left == 0 and action == self.door), self.left == 0, False, {}


class Aim(gym.Env):
    """Shows two numbers, and pays up to 1 for an action at those shares of its two ranges. It ends at once."""

    observation_space = spaces.Box(0, 1, (2,), np.float64)
    action_space = spaces.Box(np.array([[10.0], [-0.3]]), np.array([[20.0], [0.1]]), dtype=np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(0.1, 0.9, 2)
        return self.goal, {}

    def step(self, action):
        assert action in self.action_space
        low, high = self.action_space.low, self.action_space.high
        miss = np.abs(((action - low) / (high - low))[:, 0] - self.goal).sum()
        return self.np_random.random(2), 1 - miss, True, False, {}


class Made(gym.Env):
    """Has the spaces that it is given, keeps its last observation and action, and pays `pay` at each step."""

    def __init__(self, observations=None, actions=None, pay=1.0):
        self.observation_space = spaces.Box(0, 1, (2,), np.float64) if observations is None else observations
        self.action_space = spaces.Discrete(2) if actions is None else actions
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.observation_space.sample()
        return self.obs, {}

    def step(self, action):
        self.obs, self.action = self.observation_space.sample(), action
        return self.obs, self.pay + 0.0, False, False, {}


def blinkered():
    """CartPole without its velocities as a user might write it, with no bounds by which to scale the rest."""
    unbounded = spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[::2], unbounded)


gym.register("Aim-v0", Aim, reward_threshold=0.85)
gym.register("Made-v0", Made, max_episode_steps=1)
gym.register("Lever-v0", Made, max_episode_steps=1, kwargs={"actions": spaces.Box(-1, 3, (2,), np.float64)})
gym.register("Clock-v0", Clock)
gym.register("Cue-v0", Cue, reward_threshold=1.0)
gym.register("Blinkered-v0", blinkered, max_episode_steps=500)
gym.register("Gauge-v0", Gauge)
gym.register("Corridor-v0", Corridor, reward_threshold=1.0)
gym.register("Certain-v0", Lottery, kwargs={"failures": 0.0})
gym.register("Lottery-v0", Lottery, kwargs={"failures": 0.2})
gym.register("Dials-v0", Dials)
gym.register("Camera-v0", Camera)
