"""The parts of `towline launch`, which starts workers here, over SSH or on Ray."""
