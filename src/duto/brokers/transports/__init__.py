"""What is particular to each plain queue: RabbitMQ, Azure and MSMQ."""
