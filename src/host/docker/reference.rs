//! How Docker spells the names of images and of platforms.

/// The parts of `REPOSITORY[:TAG][@DIGEST]` that name an image.
#[derive(Debug, PartialEq)]
pub struct ImageName<'a> {
    pub repository: &'a str,
    /// `latest`, if the reference has no tag.
    pub tag: &'a str,
}

impl<'a> ImageName<'a> {
    pub fn of(reference: &'a str) -> Self {
        let name = reference.split('@').next().unwrap_or(reference);
        match name.rsplit_once(':') {
            // A colon before the last slash starts a registry's port, and not a tag.
            Some((repository, tag)) if !tag.contains('/') => Self { repository, tag },
            _ => Self { repository: name, tag: "latest" },
        }
    }

    /// Leaves out the registry and the namespace that Docker assumes.
    fn shortened(self) -> Self {
        let repository = self.repository.trim_start_matches("docker.io/").trim_start_matches("library/");
        Self { repository, tag: self.tag }
    }
}

/// Says whether two references mean one tag, given Docker's defaults.
pub fn is_same_reference(one: &str, other: &str) -> bool {
    ImageName::of(one).shortened() == ImageName::of(other).shortened()
}

/// Says whether a reference can become part of a URL without changing what that URL leads to.
pub fn is_safe_in_url(reference: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-:/@".contains(c);
    reference.starts_with(char::is_alphanumeric)
        && reference.chars().all(is_plain)
        && !reference.contains("..")
}

/// Spells a platform, such as `linux/arm64/v8`, from those of its parts that are known.
pub fn platform(os: Option<String>, architecture: Option<String>, variant: Option<String>) -> Option<String> {
    let mut parts: Vec<String> = [os, architecture, variant].into_iter().flatten().collect();
    parts.retain(|part| !part.is_empty());
    if parts.is_empty() { None } else { Some(parts.join("/")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_not_a_tag() {
        assert_eq!(
            ImageName::of("host:5000/tool"),
            ImageName { repository: "host:5000/tool", tag: "latest" }
        );
        assert_eq!(
            ImageName::of("host:5000/tool:2@sha256:0"),
            ImageName { repository: "host:5000/tool", tag: "2" }
        );
    }

    #[test]
    fn references_are_compared_with_the_defaults_filled_in() {
        assert!(is_same_reference("tool", "docker.io/library/tool:latest"));
        assert!(!is_same_reference("tool", "tool:2"));
        assert!(!is_same_reference("tool", "mirror/tool"));
    }

    #[test]
    fn a_name_that_could_change_a_url_is_unsafe() {
        assert!(is_safe_in_url("host:5000/my_tool-2.1@sha256:0"));
        for name in ["", "/tool", "a/../b", "tool?all=1", "two words", "é"] {
            assert!(!is_safe_in_url(name), "{name}");
        }
    }
}
