"""Everything between a PyTorch loss and the updated weights, in two passes over memory."""

import sys

from fusedstep import clip, loggers, rules, schedules
from fusedstep.compat import old_pickles, pickles
from fusedstep.diagnose.rerun import Culprit, find_nonfinite
from fusedstep.loss_scale import LossScale
from fusedstep.optimizer import Optimizer
from fusedstep.report import DivergedError, StepReport, TensorStats
from fusedstep.rules.adadelta import Adadelta
from fusedstep.rules.adafactor import Adafactor
from fusedstep.rules.adagrad import Adagrad
from fusedstep.rules.adam import Adam, AdamW
from fusedstep.rules.adamax import Adamax
from fusedstep.rules.ademamix import AdEMAMix
from fusedstep.rules.asgd import ASGD
from fusedstep.rules.bert_adam import BertAdam
from fusedstep.rules.lamb import Lamb
from fusedstep.rules.lars import Lars
from fusedstep.rules.lion import Lion
from fusedstep.rules.muon import Muon
from fusedstep.rules.nadam import NAdam
from fusedstep.rules.novograd import NovoGrad
from fusedstep.rules.prodigy import Prodigy
from fusedstep.rules.radam import RAdam
from fusedstep.rules.rmsprop import RMSprop
from fusedstep.rules.rprop import Rprop
from fusedstep.rules.schedule_free import AdamWScheduleFree, SGDScheduleFree
from fusedstep.rules.sgd import SGD
from fusedstep.rules.soap import SOAP
from fusedstep.sizing.totals import Estimate, estimate
from fusedstep.spec import from_spec
from fusedstep.spike_guard import SpikeGuard
from fusedstep.stepper.stepper import Stepper

__version__ = "0.2.0"

__all__ = [
    "ASGD",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "BertAdam",
    "Culprit",
    "DivergedError",
    "Estimate",
    "Lamb",
    "Lars",
    "Lion",
    "LossScale",
    "Muon",
    "NAdam",
    "NovoGrad",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGDScheduleFree",
    "SpikeGuard",
    "StepReport",
    "Stepper",
    "TensorStats",
    "clip",
    "estimate",
    "find_nonfinite",
    "from_spec",
    "loggers",
    "rules",
    "schedules",
    "unpickle",
]


def unpickle(name: str, *arguments: object) -> object:
    """An instance of the public class with this name, such as "fusedstep.AdamW", for `pickle` to fill with its state.

    Pickles of fusedstep's objects call it, so that they name no internal module. There is no need to call it yourself.
    """
    cls = pickles.public_class(name)
    return cls.__new__(cls, *arguments)


pickles.install([sys.modules[__name__], loggers, rules], unpickle)
old_pickles.install()
