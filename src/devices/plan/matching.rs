//! Shares out a node's devices among requests, so that none is given twice. Both are known by their indexes.

pub struct Matching {
    /// The devices that would do for each request.
    options: Vec<Vec<usize>>,
    /// The request that has each device.
    pub holders: Vec<Option<usize>>,
}

impl Matching {
    pub fn new(devices: usize) -> Self {
        Self { options: Vec::new(), holders: vec![None; devices] }
    }

    /// Adds a request for `count` of the devices in `options`. Gives its index, or `None` if they cannot be found.
    pub fn add(&mut self, count: usize, options: Vec<usize>) -> Option<usize> {
        let request = self.options.len();
        self.options.push(options);
        for _ in 0..count {
            let device = self.vacate(request, &mut vec![false; request + 1])?;
            self.holders[device] = Some(request);
        }
        Some(request)
    }

    /// Finds one more device for the request. Another request gives its own up if it can have a different one.
    fn vacate(&mut self, request: usize, asked: &mut [bool]) -> Option<usize> {
        asked[request] = true;
        if let Some(unheld) = self.options[request].iter().find(|device| self.holders[**device].is_none()) {
            return Some(*unheld);
        }
        for device in self.options[request].clone() {
            if let Some(holder) = self.holders[device]
                && !asked[holder]
                && let Some(other) = self.vacate(holder, asked)
            {
                self.holders[other] = Some(holder);
                return Some(device);
            }
        }
        None
    }
}
