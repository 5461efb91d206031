"""What befalls a scenario, and when: the same in a simulated run and in a live one."""
