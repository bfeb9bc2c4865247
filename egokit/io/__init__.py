"""Readers of tables, arrays, video and subtitles, independent of any dataset."""
