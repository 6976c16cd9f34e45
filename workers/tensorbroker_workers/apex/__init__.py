"""Ape-X DQN (Horgan et al., 2018): many actors fill one prioritized table, from which one learner samples."""

from tensorbroker_workers.algorithms import Algorithm
from tensorbroker_workers.apex.actor import act
from tensorbroker_workers.apex.learner import learn
from tensorbroker_workers.apex.network import QNetwork
from tensorbroker_workers.apex.settings import PRESETS

ALGORITHM = Algorithm(presets=PRESETS, network=QNetwork, learn=learn, act=act)
