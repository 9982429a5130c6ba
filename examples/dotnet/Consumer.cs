// Consumer HOST: waits for one string in sample_transformed, and prints it.
using System;
using System.Messaging;

static class Consumer
{
    static void Main(string[] args)
    {
        var path = args[0] + @"\private$\sample_transformed";
        using (var queue = MessageQueue.Exists(path) ? new MessageQueue(path) : MessageQueue.Create(path)) {
            queue.Formatter = new XmlMessageFormatter(new[] { typeof(string) });
            Console.WriteLine("Received: " + queue.Receive().Body);
        }
        Environment.Exit(0); // Mono's connection threads would keep the process alive.
    }
}
