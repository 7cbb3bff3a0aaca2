"""The parts of engine.py."""
