"""The checks of `towline doctor`, which tests a node before it joins."""
