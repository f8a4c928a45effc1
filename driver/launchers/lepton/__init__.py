"""`--on lepton`."""
