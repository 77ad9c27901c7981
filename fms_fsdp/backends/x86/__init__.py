"""Our kernels for x86-64 processors, and the recording of a pass so that it can be replayed without Python."""
