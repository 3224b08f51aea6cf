//! The real binary, on a real nats-server and real ONNX Runtime.
#![cfg(unix)]

mod harness;

mod cache;
mod chaos;
mod cli;
mod corpus;
mod crashes;
mod doctor;
mod embed;
mod flavours;
mod frames;
mod http;
mod jobs;
mod live;
mod models;
mod other_apis;
mod pictures;
mod precision;
mod protocol;
mod queue;
mod roles;
mod runtime;
mod scoring;
mod servers;
mod shortcut;
mod sizes;
mod slots;
mod speak;
mod store;
mod supervision;
mod tensor;
mod traces;
mod transcribe;
