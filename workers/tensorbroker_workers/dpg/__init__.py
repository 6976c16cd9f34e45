"""Ape-X DPG (Horgan et al., 2018): Ape-X for continuous actions, with a deterministic policy and its critic."""

from tensorbroker_workers.algorithms import Algorithm
from tensorbroker_workers.dpg.actor import act
from tensorbroker_workers.dpg.learner import learn
from tensorbroker_workers.dpg.network import PolicyAndCritic
from tensorbroker_workers.dpg.settings import PRESETS

ALGORITHM = Algorithm(presets=PRESETS, network=PolicyAndCritic, learn=learn, act=act)
