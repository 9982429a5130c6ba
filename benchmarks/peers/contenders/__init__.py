"""One module for each library, imported by its workers and by the method. Each has:

    commands(**setting)  the arguments to `python` of each process to start
    load(texts)          set the broker up, and fill the first pipe
    count(), outputs()   how many bodies the fourth pipe holds, and which

For latency, also `send(text)` and the generator `arrivals()`. $BENCH_URL names the broker.
"""
