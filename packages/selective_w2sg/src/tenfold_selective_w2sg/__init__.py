"""Selective Weak-to-Strong Generalization (arXiv 2511.14166), in part a reconstruction."""

from tenfold.config import register
from tenfold_selective_w2sg import students
from tenfold_selective_w2sg.demo.facts import FactsTask
from tenfold_selective_w2sg.experiment import WeakToStrongExperiment
from tenfold_selective_w2sg.selective import SelectiveStudent
from tenfold_selective_w2sg.task import BinaryTask
from tenfold_selective_w2sg.transfer import TransferExperiment

register("schema", "selective_w2sg", WeakToStrongExperiment)
register("schema", "pik_transfer", TransferExperiment)
register("task", "labelled", BinaryTask)
register("task", "facts", FactsTask)
register("student", "selective", SelectiveStudent)
register("student", "naive", students.Student)
register("student", "confidence", students.AuxiliaryConfidence)
register("student", "entropy", students.Entropy)
register("student", "product", students.Product)
register("student", "window", students.Window)
