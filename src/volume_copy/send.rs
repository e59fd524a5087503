//! The helper beside the source, which only reads.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};

use super::Report;
use super::pieces::{self, Meter, RECORD, Record};
use super::staging::STAGING;

/// Leaves out the first `skip` pieces. They are still read, for the checksum.
pub fn run(root: &Path, skip: u64, output: impl Write, report: &mut dyn FnMut(Report)) -> Result<()> {
    ensure!(!root.join(STAGING).exists(), "the source is itself a copy that is not finished");
    let mut meter = Meter::new(report);
    let mut total = 0;
    pieces::walk(root, Path::new(""), &mut |_, metadata| {
        total += if metadata.is_file() { metadata.len().min(metadata.blocks() * 512) } else { 0 };
        meter.show(0);
        Ok(())
    })?;
    meter.total = total;
    let mut archive = tar::Builder::new(lz4_flex::frame::FrameEncoder::new(output));
    let mut count = 0;
    let summary = pieces::read(root, &mut meter, |path, piece, data| {
        count += 1;
        if count > skip { append(&mut archive, path, &Record::Piece(piece.clone()), data) } else { Ok(()) }
    })?;
    append(&mut archive, Path::new("."), &Record::End(summary.checksum), &[])?;
    report(Report::Sent { skipped: summary.skipped });
    Ok(archive.into_inner()?.finish()?.flush()?)
}

pub(super) fn append(archive: &mut tar::Builder<impl Write>, path: &Path, record: &Record, data: &[u8]) -> Result<()> {
    archive.append_pax_extensions([(RECORD, &serde_json::to_vec(record)?[..])])?;
    let mut header = tar::Header::new_gnu();
    header.set_size(data.len() as u64);
    Ok(archive.append_data(&mut header, path, data)?)
}
