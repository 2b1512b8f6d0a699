int never_linked() { return 1; }
