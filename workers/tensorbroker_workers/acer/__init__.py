"""ACER (Wang et al., 2017): an actor-critic that learns from each fresh rollout, and then from replayed ones."""

from tensorbroker_workers.acer.actor import act
from tensorbroker_workers.acer.learner import learn
from tensorbroker_workers.acer.network import ActorCritic
from tensorbroker_workers.acer.settings import PRESETS
from tensorbroker_workers.algorithms import Algorithm

ALGORITHM = Algorithm(presets=PRESETS, network=ActorCritic, learn=learn, act=act)
