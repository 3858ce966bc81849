"""Lets other trainers write run folders, so that `wb watch` and `wb runs` work on them.

`callback.WorkbenchCallback` and `recorder.Recorder` are public. Both record through `writer`.
"""
