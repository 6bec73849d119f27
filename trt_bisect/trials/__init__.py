"""The one gate for running a model: worker processes, time-outs and the count of builds."""
