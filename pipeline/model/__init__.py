"""Any `transformers` decoder, cut between its layers, with no code for any one architecture and none for a device."""
