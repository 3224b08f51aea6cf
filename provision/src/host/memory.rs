//! The memory and disk that this process may still use.

use std::fs;
use std::path::Path;

/// Counts the limits of the process's cgroup and of those above it.
pub fn free_ram() -> u64 {
    let mut system = sysinfo::System::new().expect("sysinfo knows every platform of ONNX Runtime");
    system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    free_in_cgroups(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(u64::MAX).min(system.available_memory())
}

/// `sysinfo` reads only the root cgroup, and takes its page cache for used memory.
fn free_in_cgroups(mount: &Path, membership: &str) -> Option<u64> {
    let free_in = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, limit, usage, cache) = match controllers {
            "" => (mount.to_owned(), "memory.max", "memory.current", ["inactive_file", "active_file"]),
            "memory" => (
                mount.join("memory"),
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                ["total_inactive_file", "total_active_file"],
            ),
            _ => return None,
        };
        let free = |group: &Path| {
            let read = |file: &str| fs::read_to_string(root.join(group).join(file)).ok();
            let number = |file: &str| read(file)?.trim().parse::<u64>().ok();
            let (limit, statistics) = (number(limit)?, read("memory.stat")?);
            let cached =
                statistics.lines().filter_map(|line| line.split_once(' ')).filter(|(key, _)| cache.contains(key));
            let cached: u64 = cached.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum();
            Some(limit.saturating_sub(number(usage)?.saturating_sub(cached)))
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(free).min()
    };
    membership.lines().filter_map(free_in).min()
}

/// The folder itself, or the one in which it would be made.
pub fn nearest_existing(folder: &Path) -> &Path {
    folder.ancestors().find(|path| path.exists()).unwrap_or(folder)
}

pub fn free_disk(folder: &Path) -> std::io::Result<u64> {
    fs4::available_space(nearest_existing(folder))
}

/// Asks the system, and writes nothing.
pub fn is_writable(folder: &Path) -> bool {
    let existing = nearest_existing(folder);
    #[cfg(unix)]
    let allowed = rustix::fs::access(existing, rustix::fs::Access::WRITE_OK | rustix::fs::Access::EXEC_OK).is_ok();
    #[cfg(not(unix))]
    let allowed = existing.metadata().is_ok_and(|found| !found.permissions().readonly());
    existing.is_dir() && allowed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_counts_and_its_page_cache_is_free() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("jobs/memory.max", "1000\n"),
            ("jobs/memory.current", "900\n"),
            ("jobs/memory.stat", "anon 300\ninactive_file 400\nactive_file 200\n"),
            ("jobs/worker/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.usage_in_bytes", "450\n"),
            ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 50\n"),
        ] {
            let path = mount.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        }
        assert_eq!(free_in_cgroups(mount.path(), "0::/jobs/worker\n"), Some(700));
        // In a container the group's own folder is mounted as the root.
        assert_eq!(free_in_cgroups(mount.path(), "5:cpu:/\n4:memory:/docker/abc\n0::/\n"), Some(100));
        assert_eq!(free_in_cgroups(mount.path(), "0::/other\n"), None);
    }
}
