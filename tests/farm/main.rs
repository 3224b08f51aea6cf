//! The real binary, on a real nats-server and real ONNX Runtime.
#![cfg(unix)]

mod harness;

mod cli;
mod crashes;
mod embed;
mod models;
mod protocol;
mod queue;
mod servers;
mod sizes;
mod tensor;
