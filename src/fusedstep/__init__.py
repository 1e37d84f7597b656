"""Everything between a PyTorch loss and the updated weights, in two passes over memory."""

import sys

from fusedstep import clip, legacy, loggers, schedules
from fusedstep.loss_scale import LossScale
from fusedstep.report import DivergedError, StepReport, TensorStats
from fusedstep.rerun import Culprit, find_nonfinite
from fusedstep.rules.adadelta import Adadelta
from fusedstep.rules.adagrad import Adagrad
from fusedstep.rules.adam import Adam, AdamW
from fusedstep.rules.adamax import Adamax
from fusedstep.rules.bert_adam import BertAdam
from fusedstep.rules.lion import Lion
from fusedstep.rules.novograd import NovoGrad
from fusedstep.rules.rmsprop import RMSprop
from fusedstep.rules.sgd import SGD
from fusedstep.spec import from_spec
from fusedstep.spike_guard import SpikeGuard
from fusedstep.stepper.stepper import Stepper

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "BertAdam",
    "Culprit",
    "DivergedError",
    "Lion",
    "LossScale",
    "NovoGrad",
    "RMSprop",
    "SpikeGuard",
    "StepReport",
    "Stepper",
    "TensorStats",
    "clip",
    "find_nonfinite",
    "from_spec",
    "loggers",
    "schedules",
]

# Pickles name a class by its module. These stay where they are, whatever becomes of the modules behind them.
for _package in (sys.modules[__name__], loggers):
    for _name in _package.__all__:
        if isinstance(_public := getattr(_package, _name), type):
            _public.__module__ = _package.__name__
legacy.install()
