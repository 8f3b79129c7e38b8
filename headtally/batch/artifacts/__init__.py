"""The files that `count` writes besides its rows: maps, the report and pre-labels.

Each is a stage that passes counted items through. Stages run where the counting does, which may
be a Ray worker. The command's own process assembles the files that cover all inputs.
"""
