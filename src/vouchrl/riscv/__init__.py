"""An RV32IM simulator, and tasks that ask for one byte of a program to be patched."""
