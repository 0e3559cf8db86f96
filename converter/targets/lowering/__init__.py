"""One lowering for all edge targets: the module is run once, and what it does is written down in a small op set."""
