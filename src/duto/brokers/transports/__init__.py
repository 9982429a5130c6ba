"""RabbitMQ, Azure Queue Storage and MSMQ: one adapter, over a transport for each."""
