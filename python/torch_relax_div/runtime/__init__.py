"""Runs, saves and loads compiled programs. Nothing here needs TVM's compiler."""
