"""Threading, distributed execution, devices, memory management and atomic writes."""
