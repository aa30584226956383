//! HTTP clients: works out the method, which is often only implied, and rates it with each address.

use super::command::Call;
use super::judge::{Judge, Stream, UNKNOWN};
use super::paths::file_name;
use super::rule::{Client, Place};
use super::targets::Target;

const METHODS: [&str; 7] = ["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"];
const CURL_BODIES: [&str; 11] = [
    "-d",
    "--data",
    "--data-raw",
    "--data-binary",
    "--data-ascii",
    "--data-urlencode",
    "--json",
    "-F",
    "--form",
    "--form-string",
    "--mail-rcpt",
];

/// Whether a flag sends the request to another place than its URL names.
fn is_proxied(call: &Call) -> bool {
    let flags = [
        "-x",
        "--proxy",
        "--preproxy",
        "--resolve",
        "--connect-to",
        "--unix-socket",
        "--abstract-unix-socket",
    ];
    call.args.find(&flags).is_some()
        || call.args.all.iter().any(|arg| arg.starts_with("--socks"))
        // This list replaces the guest's own, which is what keeps loopback requests from the proxy.
        || call.args.values(&["--noproxy"]).iter().any(|hosts| *hosts != "*" && !hosts.contains("localhost"))
}

impl Judge<'_> {
    pub fn request(&mut self, client: Client, call: &Call) {
        let args = &call.args;
        let mut urls = call.operands().to_vec();
        urls.extend(args.values(&["--url", "--uri"]));
        let (mut methods, mut bodies) = match client {
            Client::Curl => (args.values(&["-X", "--request"]), args.values(&CURL_BODIES)),
            Client::Wget => (
                args.values(&["--method"]),
                args.values(&["--post-data", "--post-file", "--body-data", "--body-file"]),
            ),
            Client::Api => (
                args.values(&["-X", "--method", "-m"]),
                args.values(&["-f", "-F", "--field", "--raw-field", "--input", "--body"]),
            ),
            Client::Httpie => {
                let has_method =
                    urls.len() > 1 && urls[0].chars().all(|c| c.is_ascii_alphabetic() || c == UNKNOWN);
                let is_named = urls.first().is_some_and(|first| {
                    METHODS.contains(&first.to_uppercase().as_str()) || *first != "localhost"
                });
                let methods = if has_method && is_named { vec![urls.remove(0)] } else { Vec::new() };
                let mut items = urls.split_off(urls.len().min(1));
                items.retain(|item| item.contains(['=', '@']) && !item.contains("=="));
                items.extend(args.values(&["--raw"]));
                if *call.input != Stream::Empty {
                    items.push(call.input.text());
                }
                (methods, items)
            }
        };
        let headers = args.values(&["-H", "--header"]);
        let overrides = headers.iter().filter_map(|header| header.split_once(':'));
        methods.extend(
            overrides
                .filter(|(name, _)| name.to_lowercase().contains("method"))
                .map(|(_, method)| method.trim()),
        );
        let uploads = if client == Client::Curl { args.values(&["-T", "--upload-file"]) } else { Vec::new() };
        let is_query = client == Client::Curl && args.find_exact(["-G", "--get"]).is_some();
        if methods.is_empty() {
            let sends = !bodies.is_empty() && !is_query;
            methods.push(if !uploads.is_empty() {
                "PUT"
            } else if sends {
                "POST"
            } else {
                "GET"
            });
        }
        let files = bodies
            .iter()
            .filter_map(|body| body.strip_prefix('@').or(body.split_once("=@").map(|(_, path)| path)));
        for path in files.chain(uploads).chain(args.values(&["--post-file", "--body-file", "--input"])) {
            self.name_script(path);
        }
        // The operand of `gh api` and its like is a path on their service, whatever it looks like.
        let is_direct = client != Client::Api && !is_proxied(call);
        self.target =
            Target::server(is_direct && !urls.is_empty() && urls.iter().all(|url| self.is_local_url(url)));
        bodies.push(call.input.text());
        for body in bodies {
            self.search(Place::Body, body, None);
            self.sql_if_it_looks_so(body, &call.name);
        }
        if client == Client::Wget || args.find_exact(["-O"]).is_some() {
            for url in &urls {
                self.written.insert(self.likely_path(file_name(url)), Stream::Unknown);
            }
        }
        if urls.is_empty() {
            urls.push("");
        }
        for method in methods.iter().map(|method| method.to_uppercase()) {
            for url in &urls {
                if !self.spend(url.len()) {
                    return;
                }
                let part = format!("{method} {}", url.split('?').next().unwrap_or(url));
                self.target = Target::server(is_direct && self.is_local_url(url));
                if !METHODS[..3].contains(&method.as_str()) {
                    self.note_data_change(&part, "may change something on a server");
                }
                self.search(Place::Request, &format!("{method} {url}"), Some(&part));
            }
        }
    }
}
