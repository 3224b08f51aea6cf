//! The real binary, on a real nats-server and real ONNX Runtime.
#![cfg(unix)]

mod harness;

mod cli;
mod crashes;
mod doctor;
mod embed;
mod flavours;
mod models;
mod protocol;
mod queue;
mod runtime;
mod servers;
mod sizes;
mod tensor;
