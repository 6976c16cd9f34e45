"""R2D2 (Kapturowski et al., 2019): Ape-X with a recurrent network, which learns from windows of consecutive steps."""

from tensorbroker_workers.algorithms import Algorithm
from tensorbroker_workers.r2d2.actor import act
from tensorbroker_workers.r2d2.learner import learn
from tensorbroker_workers.r2d2.network import RecurrentQNetwork
from tensorbroker_workers.r2d2.settings import PRESETS

ALGORITHM = Algorithm(presets=PRESETS, network=RecurrentQNetwork, learn=learn, act=act)
