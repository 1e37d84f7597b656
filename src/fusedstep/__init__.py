"""Everything between a PyTorch loss and the updated weights, in two passes over memory."""

import sys

from fusedstep import clip, loggers, rules, schedules
from fusedstep.compat import old_pickles
from fusedstep.diagnose.rerun import Culprit, find_nonfinite
from fusedstep.loss_scale import LossScale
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
from fusedstep.spec import from_spec
from fusedstep.spike_guard import SpikeGuard
from fusedstep.stepper.stepper import Stepper

__version__ = "0.1.0"

__all__ = [
    "ASGD",
    "SGD",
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
    "Lamb",
    "Lars",
    "Lion",
    "LossScale",
    "Muon",
    "NAdam",
    "NovoGrad",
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
    "find_nonfinite",
    "from_spec",
    "loggers",
    "rules",
    "schedules",
]

# Pickles name a class by its module. These stay where they are, whatever becomes of the modules behind them.
for _package in (sys.modules[__name__], loggers, rules):
    for _name in _package.__all__:
        if isinstance(_public := getattr(_package, _name), type):
            _public.__module__ = _package.__name__
old_pickles.install()
