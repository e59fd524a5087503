//! The helper beside the new volume. It trusts nothing in the stream.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::Report;
use super::pieces::{self, LARGEST_PIECE, Meter, RECORD, Record};
use super::staging::Staging;

pub fn run(root: &Path, input: impl Read, report: &mut dyn FnMut(Report)) -> Result<()> {
    let mut staging = Staging::open(root)?;
    // A volume that has files and no staging folder is only checked: an earlier run may have ended just before it said so.
    report(Report::Ready { pieces: staging.as_ref().map_or(u64::MAX, Staging::count) });
    let mut archive = tar::Archive::new(lz4_flex::frame::FrameDecoder::new(input));
    let mut data = Vec::new();
    let mut entries = archive.entries()?;
    let checksum = loop {
        let mut entry = entries.next().context("the stream ended early")?.context("the stream is damaged")?;
        let record = entry
            .pax_extensions()?
            .into_iter()
            .flatten()
            .flatten()
            .find(|record| record.key_bytes() == RECORD.as_bytes());
        let piece = match serde_json::from_slice(record.context("the stream is not Spillway's")?.value_bytes())? {
            Record::End(checksum) => break checksum,
            Record::Piece(piece) => piece,
        };
        ensure!(entry.size() <= LARGEST_PIECE as u64, "the stream has a piece that is too large");
        data.clear();
        ensure!(entry.read_to_end(&mut data)? as u64 == entry.size(), "the stream ended early");
        let path = entry.path()?;
        let staging = staging.as_mut().context("the volume is not empty")?;
        staging.apply(&path, &piece, &data).with_context(|| format!("cannot write {}", path.display()))?;
    };
    let written = staging.as_ref().map_or_else(|| root.to_owned(), Staging::files);
    let summary = pieces::read(&written, &mut Meter::new(report), |_, _, _| Ok(()))?;
    match (staging, summary.checksum == checksum) {
        (Some(staging), true) => staging.publish()?,
        (None, true) => {}
        (Some(staging), false) => return staging.discard().map(|()| report(Report::Mismatch)),
        (None, false) => {
            bail!("the new volume holds other files already, which are left as they are. Copy to an empty one")
        }
    }
    report(Report::Verified { entries: summary.entries, bytes: summary.bytes, checksum });
    Ok(())
}
