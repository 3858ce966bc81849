"""`wb doctor`: finds out which dtypes are safe for a model, its data and the machine.

`case` says what is examined. `examine` runs a few micro-batches of it in each dtype (`trial`), compares every
module's tensors with fp32's (`comparison`), and reaches a `verdict`. `replay` does the same for the step on
which a run failed, and `diagnosis` names the cause. The result is a `report.DoctorReport`.
"""
