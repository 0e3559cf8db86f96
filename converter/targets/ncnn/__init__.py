"""ncnn: a text file of layers, and a file of their weights."""

from pathlib import Path

from converter.targets.interface import Target
from converter.targets.ncnn.writer import write
from converter.targets.running.runtime import ChildRuntime

TARGET = Target(write, ChildRuntime("ncnn", "ncnn", Path(__file__).with_name("start.py"), "run_ncnn.py"))
