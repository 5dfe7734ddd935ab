"""What `longwatch doctor` finds out: faults in the set-up, and how small a regression this machine can show."""
