// Producer HOST TEXT: sends TEXT to sample_queue.
using System;
using System.Messaging;

static class Producer
{
    static void Main(string[] args)
    {
        var path = args[0] + @"\private$\sample_queue";
        using (var queue = MessageQueue.Exists(path) ? new MessageQueue(path) : MessageQueue.Create(path))
            queue.Send(new Message(args[1]) { Recoverable = true });
        Environment.Exit(0); // Mono's connection threads would keep the process alive.
    }
}
