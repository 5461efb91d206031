"""Whole federations on one machine.

local/       `fedq run`: a broker, the aggregator and the sites, as real processes
scenario.py  A scenario file. library/ has some; api.py and commands.py run them
simulator/   A scenario in virtual time
live/        A scenario on the processes of local/
schedule/    What befalls a scenario, and when: the same for both
generated/   Made-up data, and a stand-in model
results/     A scenario's folder, losses and outcome
demos/       `fedq demo`
bench/       `fedq bench`
"""
