"""Mixed precision: which dtype to cast to, casting on a plug-in's device, and loss scaling."""
