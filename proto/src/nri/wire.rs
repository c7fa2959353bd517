//! NRI's framing: ttrpc messages on two byte streams, multiplexed over one socket.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::Error;

/// containerd reads each frame into a buffer of this size, and drops a plugin that sends more.
const MAX_SENT_FRAME: usize = 4096;
const MAX_MESSAGE: usize = 4 << 20;
const HEADER: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Channel {
    /// The runtime calls the plugin.
    Plugin = 1,
    /// The plugin calls the runtime.
    Runtime = 2,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Request = 1,
    Response = 2,
}

#[derive(Debug, PartialEq)]
pub(super) struct Message {
    pub channel: Channel,
    /// Chosen by the caller and echoed in the response.
    pub call: u32,
    pub body: Vec<u8>,
}

pub(super) struct Wire<S> {
    socket: S,
    partial: [(Channel, Vec<u8>); 2],
}

impl<S: AsyncRead + AsyncWrite + Unpin> Wire<S> {
    pub fn new(socket: S) -> Self {
        Self { socket, partial: [(Channel::Plugin, Vec::new()), (Channel::Runtime, Vec::new())] }
    }

    pub async fn send(&mut self, kind: Kind, message: Message) -> Result<(), Error> {
        let header = [&length(&message.body)[..], &message.call.to_be_bytes(), &[kind as u8, 0]].concat();
        let mut frames = Vec::new();
        for chunk in [header, message.body].concat().chunks(MAX_SENT_FRAME) {
            frames.extend([&(message.channel as u32).to_be_bytes(), &length(chunk), chunk].concat());
        }
        Ok(self.socket.write_all(&frames).await?)
    }

    pub async fn receive(&mut self) -> Result<Message, Error> {
        loop {
            for (channel, buffer) in &mut self.partial {
                if let Some(&[a, b, c, d, e, f, g, h, _, _]) = buffer.first_chunk::<HEADER>() {
                    let end = HEADER + bounded(u32::from_be_bytes([a, b, c, d]), MAX_MESSAGE)?;
                    if buffer.len() >= end {
                        let body = buffer.drain(..end).skip(HEADER).collect();
                        return Ok(Message { channel: *channel, call: u32::from_be_bytes([e, f, g, h]), body });
                    }
                }
            }
            let id = self.socket.read_u32().await?;
            let mut frame = vec![0; bounded(self.socket.read_u32().await?, HEADER + MAX_MESSAGE)?];
            self.socket.read_exact(&mut frame).await?;
            if let Some((_, buffer)) = self.partial.iter_mut().find(|(channel, _)| *channel as u32 == id) {
                buffer.extend(frame);
            }
        }
    }
}

fn length(bytes: &[u8]) -> [u8; 4] {
    u32::try_from(bytes.len()).expect("the plugin's messages are far below 4 GiB").to_be_bytes()
}

fn bounded(length: u32, limit: usize) -> Result<usize, Error> {
    Some(length as usize).filter(|length| *length <= limit).ok_or(Error::TooLarge(length))
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::*;

    async fn frames(channel: Channel, body: &[u8]) -> Vec<u8> {
        let mut wire = Wire::new(Cursor::new(Vec::new()));
        wire.send(Kind::Response, Message { channel, call: 7, body: body.to_vec() }).await.unwrap();
        wire.socket.into_inner()
    }

    #[tokio::test]
    async fn a_long_message_goes_in_small_frames_that_another_channel_may_interrupt() {
        let long = frames(Channel::Plugin, &[5; 9000]).await;
        assert_eq!(long[..8], [0, 0, 0, 1, 0, 0, 0x10, 0]);
        let (first, rest) = long.split_at(8 + MAX_SENT_FRAME);
        let mut wire = Wire::new(Cursor::new([first, &frames(Channel::Runtime, b"ok").await, rest].concat()));
        assert_eq!(wire.receive().await.unwrap(), Message { channel: Channel::Runtime, call: 7, body: b"ok".into() });
        assert_eq!(wire.receive().await.unwrap(), Message { channel: Channel::Plugin, call: 7, body: vec![5; 9000] });
    }

    #[tokio::test]
    async fn an_oversized_frame_is_refused_unread() {
        let mut wire = Wire::new(Cursor::new(vec![0, 0, 0, 1, 0xff, 0xff, 0xff, 0xff]));
        assert!(matches!(wire.receive().await, Err(Error::TooLarge(u32::MAX))));
    }
}
