"""The parts of `towline doctor`, which checks a node before it joins."""
