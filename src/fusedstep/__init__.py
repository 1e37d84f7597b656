"""Everything between a PyTorch loss and the updated weights, in two passes over memory."""

from fusedstep import clip, loggers, schedules
from fusedstep.loss_scale import LossScale
from fusedstep.optimizers.adadelta import Adadelta
from fusedstep.optimizers.adagrad import Adagrad
from fusedstep.optimizers.adam import Adam, AdamW
from fusedstep.optimizers.adamax import Adamax
from fusedstep.optimizers.bert_adam import BertAdam
from fusedstep.optimizers.lion import Lion
from fusedstep.optimizers.novograd import NovoGrad
from fusedstep.optimizers.rmsprop import RMSprop
from fusedstep.optimizers.sgd import SGD
from fusedstep.report import DivergedError, StepReport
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
    "DivergedError",
    "Lion",
    "LossScale",
    "NovoGrad",
    "RMSprop",
    "SpikeGuard",
    "StepReport",
    "Stepper",
    "clip",
    "from_spec",
    "loggers",
    "schedules",
]
