"""Runs a case in Triton's interpreter, and returns what its programs did as plain data."""

from kernellib.stepping.access import STATES, Access, LaunchAccesses, Tensor, Wrap
from kernellib.stepping.errors import SteppingError
from kernellib.stepping.recording import Recording, Step, Value
from kernellib.stepping.running import Run, accesses, interpreted, record

__all__ = [
    "STATES",
    "Access",
    "LaunchAccesses",
    "Recording",
    "Run",
    "Step",
    "SteppingError",
    "Tensor",
    "Value",
    "Wrap",
    "accesses",
    "interpreted",
    "record",
]
