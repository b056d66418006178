"""The core as the event loop sees it: the bridge to its thread, thread pools, and bounds on memory."""
