//! Names a file's type from its first bytes, in the words that `file` uses and rules therefore expect.

use std::io::Write;

use super::transform::is_space;

/// A type is named once this much of the file, or all of it, has arrived.
pub const MAGIC_BYTES: usize = 512;

/// Offset, the bytes there, and the name. The first match wins.
const SIGNATURES: &[(usize, &[u8], &str)] = &[
    (0, b"\xff\xd8\xff", "JPEG image data"),
    (0, b"II*\0", "TIFF image data, little-endian"),
    (0, b"MM\0*", "TIFF image data, big-endian"),
    (0, b"\0\0\x01\0", "MS Windows icon resource"),
    (8, b"WEBPVP8", "RIFF (little-endian) data, Web/P image"),
    (8, b"WAVEfmt", "RIFF (little-endian) data, WAVE audio"),
    (8, b"AVI LIST", "RIFF (little-endian) data, AVI"),
    (4, b"ftyp", "ISO Media"),
    (0, b"ID3", "Audio file with ID3"),
    (0, b"OggS", "Ogg data"),
    (0, b"FLV\x01", "Macromedia Flash Video"),
    (0, b"FWS", "Macromedia Flash data"),
    (0, b"CWS", "Macromedia Flash data (compressed)"),
    (0, b"ZWS", "Macromedia Flash data (lzma compressed)"),
    (30, b"META-INF/", "Java archive data (JAR)"),
    (30, b"[Content_Types].xml", "Microsoft OOXML"),
    (0, b"PK\x03\x04", "Zip archive data"),
    (0, b"PK\x05\x06", "Zip archive data (empty)"),
    (0, b"7z\xbc\xaf\x27\x1c", "7-zip archive data"),
    (0, b"Rar!\x1a\x07", "RAR archive data"),
    (0, b"MSCF\0\0\0\0", "Microsoft Cabinet archive data"),
    (257, b"ustar  \0", "POSIX tar archive (GNU)"),
    (257, b"ustar\0", "POSIX tar archive"),
    (0, b"\x1f\x8b", "gzip compressed data"),
    (0, b"BZh", "bzip2 compressed data"),
    (0, b"\xfd7zXZ\0", "XZ compressed data"),
    (0, b"\x28\xb5\x2f\xfd", "Zstandard compressed data"),
    (0, b"!<arch>\ndebian", "Debian binary package"),
    (0, b"\xed\xab\xee\xdb", "RPM"),
    (0, b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "Composite Document File V2 Document"),
    (0, b"{\\rtf", "Rich Text Format data"),
    (0, b"%!PS", "PostScript document text"),
    (0, b"ITSF", "MS Windows HtmlHelp Data"),
    (0, b"L\0\0\0\x01\x14\x02\0", "MS Windows shortcut"),
    (0, b"\xca\xfe\xba\xbe", "compiled Java class data"),
    (0, b"dex\n", "Dalvik dex file"),
    (0, b"\0asm", "WebAssembly (wasm) binary module"),
    (0, b"\xcf\xfa\xed\xfe", "Mach-O 64-bit executable"),
    (0, b"\xce\xfa\xed\xfe", "Mach-O executable"),
    (0, b"wOFF", "Web Open Font Format"),
    (0, b"wOF2", "Web Open Font Format (Version 2)"),
    (0, b"SQLite format 3\0", "SQLite 3.x database"),
    (0, b"-----BEGIN CERTIFICATE-----", "PEM certificate"),
];

/// Words near the start of a text, in lower case, and the kind of text that they mark.
const TEXTS: &[(&str, &str)] = &[
    ("#!/bin/sh", "POSIX shell script, "),
    ("#!/bin/bash", "Bourne-Again shell script, "),
    ("#!/usr/bin/perl", "Perl script text executable, "),
    ("#!/usr/bin/python", "Python script, "),
    ("#!/usr/bin/env python", "Python script, "),
    ("<?php", "PHP script, "),
    ("<svg", "SVG Scalable Vector Graphics image, "),
    ("<?xml", "XML 1.0 document, "),
    ("<!doctype html", "HTML document, "),
    ("<html", "HTML document, "),
    ("<head", "HTML document, "),
    ("<title", "HTML document, "),
    ("<script", "HTML document, "),
    ("@echo off", "DOS batch file, "),
];

pub(super) fn describe(file: &[u8], out: &mut Vec<u8>) {
    let head = &file[..file.len().min(MAGIC_BYTES)];
    let has = |at: usize, bytes: &[u8]| head.get(at..).is_some_and(|rest| rest.starts_with(bytes));
    let byte = |at: usize| head.get(at).map_or(0, |&byte| usize::from(byte));
    let little = |at| byte(at) | byte(at + 1) << 8;
    let big = |at| byte(at) << 8 | byte(at + 1);
    let text = |at: usize| String::from_utf8_lossy(head.get(at..at + 3).unwrap_or_default());
    // Writing to a vector cannot fail.
    _ = if has(0, b"%PDF-") {
        write!(out, "PDF document, version {}", text(5))
    } else if has(0, b"\x89PNG\r\n\x1a\n") {
        write!(out, "PNG image data, {} x {}", big(18), big(22))
    } else if has(0, b"GIF8") {
        write!(out, "GIF image data, version {}, {} x {}", text(3), little(6), little(8))
    } else if has(0, b"\xff\xd8\xff") && has(6, b"JFIF") {
        write!(out, "JPEG image data, JFIF standard {}.{:02}", byte(11), byte(12))
    } else if has(0, b"\x7fELF") {
        let kind = match byte(16) | byte(17) {
            1 => "relocatable",
            3 => "shared object",
            _ => "executable",
        };
        write!(out, "ELF {}-bit {}SB {kind}", byte(4) * 32, if byte(5) == 2 { 'M' } else { 'L' })
    } else if has(0, b"MZ") && has(little(60), b"PE\0\0") {
        let at = little(60);
        let (plus, cpu) = if little(at + 24) == 0x20b { ("+", "x86-64") } else { ("", "Intel 80386") };
        let library = if little(at + 22) & 0x2000 == 0 { "" } else { " (DLL)" };
        let subsystem = ["native", "native", "GUI", "console"][little(at + 92).min(3)];
        write!(out, "PE32{plus} executable{library} ({subsystem}) {cpu}, for MS Windows")
    } else if has(0, b"MZ") {
        write!(out, "MS-DOS executable")
    } else if let Some((.., name)) = SIGNATURES.iter().find(|(at, bytes, _)| has(*at, bytes)) {
        write!(out, "{name}")
    } else if head.is_empty() {
        write!(out, "empty")
    } else if head.iter().any(|&byte| byte < b' ' && !is_space(byte)) {
        write!(out, "data")
    } else {
        let lower = String::from_utf8_lossy(head).to_ascii_lowercase();
        let kind = TEXTS.iter().find(|(mark, _)| lower.contains(mark)).map_or("", |(_, kind)| kind);
        write!(out, "{kind}{} text", if head.is_ascii() { "ASCII" } else { "Unicode text, UTF-8" })
    };
}

#[cfg(test)]
mod tests {
    #[test]
    fn common_types_are_named() {
        let cases: [(&[u8], &str); 5] = [
            (b"%PDF-1.7\n", "PDF document, version 1.7"),
            (b"GIF89a\x02\x01\x03\0", "GIF image data, version 89a, 258 x 3"),
            (b"PK\x03\x04", "Zip archive data"),
            (b"\n<HTML><body>", "HTML document, ASCII text"),
            (b"\x01\x02", "data"),
        ];
        for (file, expected) in cases {
            let mut name = Vec::new();
            super::describe(file, &mut name);
            assert_eq!(String::from_utf8_lossy(&name), expected);
        }
    }
}
