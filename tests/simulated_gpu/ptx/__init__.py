"""PTX emulator: translates the PTX that Triton compiles into C, and runs every thread on the CPU."""
